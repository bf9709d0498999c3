"""Below the limits, the work of `garrison lower` grows in step with a spec. Work is counted in calls, not seconds."""

import cProfile
import pstats

import pytest
from support.command import printed

import garrison_dsl as gq
from garrison_dsl.tensors import random_inputs

GEMM = "sum[k](x[m, k] * w[n, k])"


def joined(operator, pattern, first, count):
    if count == 1:
        return pattern.format(first)
    half = count // 2
    return (
        f"({joined(operator, pattern, first, half)} {operator} {joined(operator, pattern, first + half, count - half)})"
    )


def spec(decode="q * s", lets="", value=GEMM, members=""):
    return f"""format f[n, k] {{ q: int4[n, k]; s: float16[n, k // 32]; {members} decode {decode} }}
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


def doubling(first, step, count):
    """Lets up to `a`, each of which uses the one before twice."""
    names = [*(f"a{i}" for i in range(count)), "a"]
    lets = (f"let {name} = {step.format(before)};" for before, name in zip(names, names[1:]))
    return f"let a0 = {first}; {' '.join(lets)}"


def lookups(count):
    tables = "".join(f"c{i + 1}: uint1[c{i}, c{i}, c{i}];" for i in range(count))
    return spec(f"c{count} * s", members=f"c0: uint1[n, k]; {tables}")


DOUBLING = {
    "sums": lambda count: spec("a", members=doubling("q * s", "{0} + {0}", count)),
    "products": lambda count: spec("a", members=doubling("q * s", "{0} * {0}", count)),
    "quotients": lambda count: spec("a", members=doubling("q * s", "{0} / {0}", count)),
    "a core": lambda count: spec("a * s", members=doubling("q", "max({0}, 1 - {0})", count)),
    "a scale": lambda count: spec("q * a", members=doubling("s", "{0} + {0}", count)),
    "a subscript": lambda count: spec("q * t", members=doubling("k", "{0} // 2 + {0} // 3", count) + "t: int8[n, a];"),
    "an epilogue": lambda count: spec(lets=doubling(GEMM, "{0} + {0}", count - 1)).replace(f"= {GEMM} }}", "= a }"),
    "squares of squares": lambda count: spec(
        "a", doubling("w[n, 0]", "{0} * {0}", count), f"a * {GEMM}", doubling("q * s", "{0} * {0}", count)
    ),
    "lookups": lookups,
}


@pytest.mark.parametrize("name", DOUBLING)
def test_work_follows_the_text_and_not_its_expansion(name, tmp_path):
    """From 5 lets to 10 the expansion grows 32 times. The first round only fills the caches that all specs share."""
    calls = []
    for count in (4, 5, 10):
        (tmp_path / "lets.gq").write_text(DOUBLING[name](count))
        with cProfile.Profile() as profile:
            printed("check", tmp_path / "lets.gq", "--target", "sm90", "--dims", "N=128,K=256")
            kernel = gq.load(tmp_path / "lets.gq").kernel()
            kernel.reference(**random_inputs(kernel._ir, {"M": 2, "N": 8, "K": 64}))
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 3 * calls[1]


def test_a_huge_expansion_is_printed_with_lets(tmp_path):
    (tmp_path / "lookups.gq").write_text(lookups(28))
    text = printed("lower", tmp_path / "lookups.gq", "--target", "cpu", "--after", "contract")
    assert "let $1 = w.c1[$0, $0, $0];" in text and len(text) < 3000
