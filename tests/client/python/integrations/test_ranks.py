from pathlib import Path

import torch

import ema_sidecar as es
from drop_ins import PYTHONPATH
from oracle import Oracle
from training import assert_same_bits


def test_two_processes_share_one_average_under_each_framework(script, client, name, tmp_path):
    """One test, since starting the processes costs far more than the training."""
    paths = f"{Path(__file__).parent}:{PYTHONPATH}"
    code = f"import two_ranks; two_ranks.main(NAME, {str(tmp_path)!r})"
    script(code, PYTHONPATH=paths, OMP_NUM_THREADS="1").succeed()
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]

    for results in ranks:
        assert results["failed"] == ["no room"] * 4
    frameworks = ["accelerate", "lightning", "transformers"]
    assert [m for m in client.models() if name in m] == [f"{name}-{f}" for f in frameworks]
    for framework in frameworks:
        first, *later = ranks[0][framework, False]["trained"]
        oracle = Oracle(first, es.Ramp(0.9))
        for oracle.source in later:
            oracle.update()
        assert oracle.step == 8
        snapshot = client.snapshot(f"{name}-{framework}")  # The resumed run's.
        oracle.check(snapshot)
        assert client.stats(snapshot.name).applied == 4

        for rank, results in enumerate(ranks):
            # Lightning's validate() itself gives every rank the first one's buffers.
            owner = ranks[0] if framework == "lightning" else results
            for resume in (False, True):
                result = results[framework, resume]
                assert_same_bits(result["evaluated"], snapshot.state_dict())
                assert_same_bits(result["final"], owner[framework, resume]["trained"][-1])
                assert result["has_state"] == (rank == 0)
                assert 'no track "absent"' in result["error"]
        assert [path.name for path in (tmp_path / framework / "export").iterdir()] == ["rank-0"]
