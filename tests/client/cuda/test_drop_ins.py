"""The drop-ins whose references need no other package, with weights on a GPU."""

import pytest
import torch

from drop_ins import Network, Run, assert_within_rounding, each


@each("fme", "dreambooth", "textual_inversion", "swa_utils")
@pytest.mark.parametrize("shadow", ["cpu", "cuda"])
def test_a_drop_in_lends_and_holds_no_gpu_memory_between_uses(kind, shadow, card):
    run = Run(model=Network().to(card.device))
    theirs = kind.make(run.model, original=True)
    # Its first step takes the gradients' memory, and leaves `theirs` with the initial weights.
    run.run(1, kind)
    before = torch.cuda.memory_allocated()
    ours = kind.make(Network().to(card.device), optimizer=run.optimizer, shadow_device=shadow)
    for _ in range(2):
        run.run(6, kind, ours, theirs)
        assert torch.cuda.memory_allocated() == before
        assert_within_rounding(kind.head_bias(ours).cpu(), kind.head_bias(theirs).cpu())
    assert card.daemon.client.stats(ours.sidecar_name).capture == card.capture_for(shadow)


@each("swa_utils")
@pytest.mark.filterwarnings("ignore:.*kept in the trainer")
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_custom_function_runs_where_the_original_would_run_it(kind, device, card):
    run, seen = Run(model=Network().to(card.device)), set()

    def halve(average, weights, count):
        seen.update((average.device, weights.device, count.device))
        return (average + weights) / 2

    both = [kind.make(run.model, original=f, avg_fn=halve, device=device) for f in (False, True)]
    run.run(4, kind, *both)
    assert seen == {both[1].module.head.bias.device}
    assert_within_rounding(*(ema.module.state_dict() for ema in both))
