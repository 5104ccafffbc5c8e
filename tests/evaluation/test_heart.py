import pytest

import bayesfed
from examples.heart.run import prepare
from tests.support import heart_folder


@pytest.mark.data
@pytest.mark.skipif(heart_folder() is None, reason="BAYESFED_DATA has no heart/ folder")
def test_the_coefficients_are_those_of_pooled_monte_carlo(tmp_path, caplog):
    with caplog.at_level("WARNING", "bayesfed"):  # The benchmarks silence the log on import.
        from benchmarks.uncertainty import EVERY_ROW, against_pooled
    keys = prepare(heart_folder(), tmp_path / "data") | EVERY_ROW | {"workers": 1, "rounds": 10}
    found = against_pooled(bayesfed.run(keys, tmp_path / "run").path, heart_folder(), keys, 50)
    assert found["width ratio"].between(0.9, 1.1).all()
    assert found["shift"].abs().max() < 0.1
