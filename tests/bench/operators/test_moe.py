import numpy as np
import pytest

from terrazzo.bench.operators.moe import EXPERTS, MOE


@pytest.fixture(scope="module")
def problem():
    (problem,) = MOE.problems((256, 128), [1, 6]).values()
    return problem


def test_one_token_meets_every_expert_before_any_again(problem):
    assert sorted(np.concatenate(problem.batches[0].choices).ravel()) == list(range(EXPERTS))


@pytest.mark.parametrize("name", ["terrazzo", "torch-f32"])
def test_contenders_are_right_and_other_experts_would_show(problem, name):
    (contender,) = (each for each in MOE.contenders if each.name == name)
    if contender.is_peer:
        pytest.importorskip(contender.package)
    for trial in contender.prepare(problem, 1).trials:
        assert trial.error(trial.call()) < contender.tolerance < trial.error(trial.call())
