"""Below the limits, the work of `garrison lower` grows in step with a spec. Work is counted in calls, not seconds."""

import cProfile
import pstats

import pytest
from support.command import printed

GEMM = "sum[k](x[m, k] * w[n, k])"


def joined(operator, pattern, first, count):
    if count == 1:
        return pattern.format(first)
    half = count // 2
    return (
        f"({joined(operator, pattern, first, half)} {operator} {joined(operator, pattern, first + half, count - half)})"
    )


def spec(decode="q * s", lets="", value=GEMM):
    return f"""format f[n, k] {{ q: int4[n, k]; s: float16[n, k // 32]; decode {decode} }}
    kernel g(x: bfloat16[M, K], w: f[N, K]) -> y: bfloat16[M, N] {{ {lets} y[m, n] = {value} }}"""


def reused(count):
    lets = "".join(f"let b{i} = sum[k](x[m, k] * w[n, k] * a) + {i};" for i in range(count))
    return spec(lets=f"let a = {joined('+', 'n * {}.5', 0, count)}; {lets}")


SPECS = {
    "quotients": lambda count: spec(f"s * q * {joined('+', 'k // {}', count, count)}"),
    "remainders": lambda count: spec(f"s * q * {joined('+', 'k % {}', count, count)}"),
    "factors": lambda count: spec(value=f"sum[k](w[n, k] * {joined('*', '(x[m, k] + {}.5)', 0, count)})"),
    "one let in many": reused,
}


@pytest.mark.parametrize("name", SPECS)
def test_four_times_the_spec_is_about_four_times_the_work(name, tmp_path):
    calls = []
    for count in (60, 240):
        (tmp_path / "long.gq").write_text(SPECS[name](count))
        with cProfile.Profile() as profile:
            printed("lower", tmp_path / "long.gq", "--target", "cpu", "--dims", "N=128,K=4096")
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 6.5 * calls[0]
