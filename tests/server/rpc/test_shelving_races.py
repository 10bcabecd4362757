"""Trainers, readers and the shelf all want one name at once."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from harness import wait_until


def test_a_run_that_ends_and_resumes_at_any_moment_is_never_shelved_under_its_trainer(
    new_daemon, connect, api
):
    daemon, chance = new_daemon().start(), random.Random(0)
    raw = connect(daemon)
    raw.register(if_exists="IF_EXISTS_RESUME")
    steps = 150

    def read():
        while (found := raw.pull())[0] < steps:
            assert found[1] == (found[0],) * 4

    with ThreadPoolExecutor(2) as pool:
        reader = pool.submit(read)
        try:
            for step in range(1, steps + 1):
                # At decay 0.5, this takes the average from the last step's number to this one's.
                raw.push(raw.floats(*[step + 1] * 4), step=step)
                end = api.FinishRequest(name=raw.name, tracker_id=raw.tracker_id)
                finishing = raw.stub.Finish.future(end)
                wait_until(lambda: daemon.client.stats(raw.name).state == "finished")
                time.sleep(chance.random() * 0.01)
                assert raw.register(if_exists="IF_EXISTS_RESUME").step == step
                finishing.result()
        except BaseException:
            daemon.kill()
            raise
        reader.result()
