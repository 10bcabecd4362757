// The thread that talks to the daemon, so that the trainer does not.

#ifndef EMA_CLIENT_CPP_SESSION_SENDER_H_
#define EMA_CLIENT_CPP_SESSION_SENDER_H_

#include <thread>

#include "client/cpp/session/job_queue.h"
#include "client/cpp/session/session.h"

namespace ema {

// It does the queue's jobs one at a time, and a job fails when no daemon has made progress for
// the options' timeout. The arguments outlive it. Destroying it closes the queue.
std::jthread StartSender(Session& session, JobQueue& queue, const TrackerOptions& options);

}  // namespace ema

#endif  // EMA_CLIENT_CPP_SESSION_SENDER_H_
