// The mathematics of post-hoc averages (Karras et al., arXiv 2312.02696). A power-function average
// at time t gives the weights of each earlier time u a share in proportion to u^gamma.

#ifndef EMA_COMMON_SCHEDULE_PROFILE_H_
#define EMA_COMMON_SCHEDULE_PROFILE_H_

#include <cstddef>
#include <span>
#include <vector>

namespace ema {

// The exponent of the power-function profile of this relative width, and the reverse.
double PowerFunctionGamma(double sigma_rel);
double PowerFunctionWidth(double gamma);

struct Profile {
  bool operator==(const Profile&) const = default;

  double time;   // Above 0.
  double gamma;  // Above -0.5.
};

// A sum of averages that stands in for another.
struct Mix {
  std::vector<double> weights;  // One for each source. They add up to 1.
  // The distance between the sum's profile and the target's, as a share of the target's length.
  double error = 0;
};

// The least-squares mix of `sources`, of which there is at least one, for each target.
std::vector<Mix> SolveMixes(std::span<const Profile> sources, std::span<const Profile> targets);

// The averages of one time. A list of them is in the order of their times.
using Moment = std::vector<Profile>;

// The positions of as many moments as SolveMixes takes in a fraction of a second, spread evenly.
// The last is among them.
std::vector<size_t> SolvableMoments(std::span<const Moment> moments);

// Of two moments or more, the one whose loss adds least to the errors of the usual widths at the
// last time. It is never the last.
size_t LeastUsefulMoment(std::span<const Moment> moments);

}  // namespace ema

#endif  // EMA_COMMON_SCHEDULE_PROFILE_H_
