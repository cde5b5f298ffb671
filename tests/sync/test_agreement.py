from thinwire.sync import in_fp32


def test_settings_are_compared_in_fp32_but_for_whole_numbers_that_it_cannot_hold():
    assert in_fp32([0.1 + 1e-12, 1, 2**24 + 1]) == [0.1, 1.0, 2**24 + 1]
