"""The cost model against the stored times of an H100, and the fitter."""

from dataclasses import replace

import pytest

from garrison_dsl.bench import calibration, refit
from garrison_dsl.passes.schedule.rates import RATES


@pytest.fixture(scope="module")
def samples():
    return calibration.read(calibration.TIMES_FILE)


@pytest.fixture(scope="module")
def cells(samples):
    return refit.timed_cells([each for each in samples if each.cell.workload == "nvfp4"])


def test_every_cell_has_times_and_they_survive_a_round_trip(samples, tmp_path):
    assert list(dict.fromkeys(each.cell for each in samples)) == list(calibration.cells())
    calibration.write(samples, tmp_path / "times.csv")
    assert calibration.read(tmp_path / "times.csv") == samples


def test_the_shipped_rates_pick_nearly_the_fastest_tiling(cells):
    def worst(rates):
        return max(cell.regret(rates) for cell in cells)

    assert worst(RATES) < 1.08 < worst(replace(RATES, fixup_us=0, peer_us=0, partial_bytes_per_clock=1e6, issue_cost=0))


def test_a_fit_finds_a_rate_that_was_changed(cells):
    slower = replace(RATES, launch_us=2 * RATES.launch_us)
    made_up = [replace(cell, microseconds=cell.estimates(slower)) for cell in cells if cell.tilings[0][0].rows <= 16]
    fitted = refit.fit(made_up, RATES, ["launch_us", "tile_clocks"])
    assert fitted.launch_us > 1.2 * RATES.launch_us and fitted.cta_us == RATES.cta_us
