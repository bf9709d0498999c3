import pytest
import torch
from emulation.cuda_kernels import kernel

import garrison_dsl as gq


def run(body, size, *, threads=64, blocks=1, shared_bytes=1024):
    """The result in both orders."""
    launch = kernel("const int* in, int* out", body, threads=threads, shared_bytes=shared_bytes)
    results = torch.zeros(2, size, dtype=torch.int32)
    for reverse, out in enumerate(results):
        launch(torch.arange(256, dtype=torch.int32), out, blocks, reverse=bool(reverse))
    return results.tolist()


@pytest.mark.parametrize(("barrier", "distance"), [("gq_sync_block();", 32), ("gq_bar_warp_sync();", 1)])
def test_a_removed_barrier_reads_poison(barrier, distance):
    body = f"""
      gq_st_shared_b32(base + 4 * thread, thread);
      {barrier}
      out[thread] = gq_ld_shared_int32(base + 4 * (thread ^ {distance}));"""
    assert run(body, 64) == [[thread ^ distance for thread in range(64)]] * 2
    assert all(result.count(-1) == 32 for result in run(body.replace(barrier, ""), 64))


def test_nobody_waits_for_threads_that_returned():
    body = """
      if (thread >= 40) return;
      gq_sync_block();
      out[thread] = gq_vote_popc(1);"""
    assert run(body, 40, threads=100) == [[32] * 32 + [8] * 8] * 2


def test_a_copy_lands_only_when_awaited():
    body = """
      gq_st_shared_b32(base, 5);
      gq_cp_async_16(base, in, 16, 1);
      gq_cp_async_16(base + 16, in, 1 << 20, 0);
      out[0] = gq_ld_shared_int32(base);
      gq_cp_async_wait_all();
      for (int i = 0; i < 3; ++i) out[1 + i] = gq_ld_shared_int32(base + 8 * i);"""
    assert run(body, 4, threads=1) == [[-1, 4, 6, 0]] * 2


def test_waiting_for_one_bulk_copy_lands_no_other():
    body = """
      for (int i = 0; i < 2; ++i) {
        gq_mbarrier_init(base + 8 * i, 1);
        gq_mbarrier_arrive_expect_tx(base + 8 * i, 32);
        gq_cp_async_bulk(base + 32 + 32 * i, in, 32 + 32 * i, 32, base + 8 * i);
      }
      for (int i = 0; i < 2; ++i) {
        gq_mbarrier_wait(base + 8 - 8 * i, 0);
        out[2 * i] = gq_ld_shared_int32(base + 60), out[2 * i + 1] = gq_ld_shared_int32(base + 92);
      }"""
    assert run(body, 4, threads=1) == [[-1, 23, 15, 23]] * 2


def test_the_last_block_gathers_tagged_sums_and_wipes_the_tags():
    body = """
      float sums[2] = {float(blockIdx.x + 1), 10}, total = 0;
      if (blockIdx.x < 2) return gq_st_relaxed_tagged(out, 1, blockIdx.x, sums);
      for (int block = 0; block < 2; ++block) {
        while (gq_ld_relaxed_untagged(sums, out, 1, block)) {}
        total += sums[0] * sums[1], gq_st_relaxed_no_tag(out, 1, block);
      }
      out[0] = total;"""
    launch, out = kernel("int* out", body, threads=1), torch.zeros(12, dtype=torch.int32)
    launch(out, 3)
    assert out.tolist() == [30] + [0] * 11
    with pytest.raises(gq.Error, match="spinning on 'out'"):
        launch(out, 3, reverse=True)


def test_atomics_and_scalars():
    body = """
      if (thread == 0) gq_st_shared_b32(base, 0);
      gq_sync_block();
      gq_red_shared_inc(base);
      gq_sync_block();
      gq_red_max_u32(ranks, 0, gq_ld_shared_int32(base) + thread);
      gq_tally(totals, 0, step * min(big >> 40, thread));
      gq_red_or_b8(flags, 4, 1 << thread % 8);"""
    signature = "uint* ranks, double* totals, uchar* flags, float step, int64_t big"
    ranks, totals = torch.zeros(1, dtype=torch.int32), torch.zeros(2, dtype=torch.float64)
    flags = torch.zeros(8, dtype=torch.uint8)[:5]
    kernel(signature, body, threads=640, shared_bytes=4)(ranks, totals, flags, 0.5, 1 << 40, 1)
    assert (ranks.item(), totals.tolist(), flags.tolist()) == (640 + 639, [639 / 2, 640], [0, 0, 0, 0, 255])
