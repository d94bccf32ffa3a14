import tiers

IDS = [f"tests/ops/test_some.py::test_case[{number}]" for number in range(40)]


def test_the_sample_follows_the_seed_and_not_the_order_of_collection():
    first = tiers.sample(IDS, "one commit")
    assert len(set(first)) == tiers.SAMPLE_SIZE
    assert first == tiers.sample(reversed(IDS), "one commit") != tiers.sample(IDS, "another")


def test_in_time_every_slow_test_is_sampled_but_for_downloads():
    download = "tests/integrations/test_real_models.py::test_peak_memory"
    assert {each for seed in range(200) for each in tiers.sample([*IDS, download], seed)} == set(IDS)
