import pytest
from support.random_specs import draw
from support.values import as_output

from garrison_dsl.language import loads_module
from garrison_dsl.reference import Precision, compare, reference
from garrison_dsl.tensors import bind_arguments, random_inputs


@pytest.mark.parametrize("seed", range(40))
def test_a_drawn_case_is_legal_and_its_own_reference_passes(seed):
    case = draw(seed)
    (kernel,) = loads_module(case.text).kernels.values()
    bound = bind_arguments(kernel, [], random_inputs(kernel, case.sizes, seed))
    assert bound.sizes == case.sizes and set(case.weights) <= set(bound.values)
    expected = reference(kernel, bound)
    assert expected.isfinite().all()
    comparison = compare(kernel, bound, as_output(kernel, expected), Precision(0.0))
    assert comparison.ok, f"{comparison}\n{case.text}"


def test_the_seed_decides_the_case():
    assert draw(7) == draw(7) and len({draw(seed).text for seed in range(50)}) == 50
