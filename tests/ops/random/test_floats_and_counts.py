"""The generators' floats, and `multinomial_counts` at its limits."""

import numpy
import pytest
import torch

import tuned_kernels as kernels
from tuned_kernels import random
from tuned_kernels.runtime.planning.introspection import capture


def test_uniform_doubles_are_numpy_s(device):
    ours = random.pcg64(100, 7, dtype=torch.float64, device=device)
    assert ours.tolist() == numpy.random.default_rng(7).random(100).tolist()
    ours = random.philox(100, 7, 1, dtype=torch.float64, device=device)
    assert ours.tolist() == numpy.random.Generator(numpy.random.Philox(key=7)).random(100).tolist()


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 32), (torch.float64, 53)])
def test_the_first_and_last_words_give_finite_normals_and_no_one(dtype, bits, device):
    """xoshiro256**'s first word is 9 × rotl(5 × s[1], 7), which can be solved for s[1]."""
    farthest = -torch.special.ndtri(torch.tensor(0.5**bits / 2, dtype=torch.float64)).item()
    for word, sign in ((0, -1), (2**64 - 1, 1)):
        turned = word * pow(9, -1, 2**64) % 2**64
        seed = 1, (turned >> 7 | turned << 57) * pow(5, -1, 2**64) % 2**64, 0, 0
        normal = random.xoshiro256(1, seed, dtype=dtype, distribution="normal", device=device)
        assert normal.item() == pytest.approx(sign * farthest, rel=4 * torch.finfo(dtype).eps)
        assert 0 <= random.xoshiro256(1, seed, dtype=dtype, device=device).item() < 1


def test_a_rare_category_beside_a_vast_one_gets_its_share(device):
    """1 - p would round to 0 here, and the weights' sum overflows."""
    torch.manual_seed(0)
    probs = torch.tensor([1e292, 1.5e308, 0, 1.5e308], dtype=torch.float64, device=device)
    counts = random.multinomial_counts(9 * 10**15, probs, size=(2000, 4))
    assert counts.sum(1).eq(9 * 10**15).all()
    assert counts[:, 0].double().mean().item() == pytest.approx(0.3, abs=0.07)
    assert not counts[:, 2].any()
    with pytest.raises(ValueError, match="total_count must be a whole number from 0 to 2"):
        random.multinomial_counts(2**53, probs)


def test_randperm_of_wide_unsigned_integers(device):
    found = kernels.randperm(100, dtype=torch.uint32, device=device)
    assert sorted(found.tolist()) == list(range(100))


def test_a_vast_row_of_expanded_weights_is_counted_in_64_bits():
    call = capture(random.multinomial_counts, torch.tensor(3), torch.ones(1).expand(2**32 + 1))
    (launch,) = call.launches(call.default())
    assert "u32" not in launch.kernel.expression
