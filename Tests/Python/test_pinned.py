"""Pinned memory in PyTorch and CuPy."""

import mila_compute

MEBI = 1 << 20
A_WHILE = 400_000_000  # GPU cycles.


def test_a_pinned_tensor_is_not_rounded_to_a_power_of_two(torch):
    torch.empty(1, pin_memory=True)
    torch._C._host_emptyCache()
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    pinned = torch.empty(129 * MEBI, dtype=torch.uint8, pin_memory=True)
    assert pinned.is_pinned()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before <= 130 * MEBI


def test_tensors_that_go_during_their_copies_arrive_whole(torch):
    side = torch.cuda.Stream()
    for stream in (torch.cuda.default_stream(), side, torch.cuda.ExternalStream(side.cuda_stream)):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(A_WHILE)
            sources = (torch.full((MEBI + 999 * value,), value, pin_memory=True)[5:] for value in range(40))
            copies = [source.cuda(non_blocking=True) for source in sources]
            assert [copy.unique().tolist() for copy in copies] == [[value] for value in range(40)]


def test_a_data_loader_with_workers_pins_its_batches(torch):
    rows = [torch.full((100_000 + 7777 * value,), value) for value in range(64)]
    loader = torch.utils.data.DataLoader(rows, num_workers=2, pin_memory=True, multiprocessing_context="fork")
    torch.cuda._sleep(A_WHILE)
    copies = [batch.cuda(non_blocking=True) for batch in loader if batch.is_pinned()]
    assert [copy.unique().tolist() for copy in copies] == [[value] for value in range(64)]


def test_a_graph_keeps_the_pinned_tensors_that_it_copies(torch):
    earlier, graph = torch.full((MEBI,), 3, pin_memory=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = earlier.cuda(non_blocking=True) + torch.full((MEBI,), 4, pin_memory=True).cuda(non_blocking=True)
    del earlier
    others = [torch.zeros(MEBI, dtype=torch.long, pin_memory=True) for _ in range(4)]
    graph.replay()
    assert total.unique().tolist() == [7 + others[0][0].item()]


def test_cupy_uploads_through_the_same_pool(torch, cupy):
    import cupyx
    import numpy

    mila_compute.use_in_cupy()
    address = torch.empty(300 * MEBI, dtype=torch.uint8, pin_memory=True).data_ptr()
    assert address <= cupyx.empty_pinned(299 * MEBI, numpy.uint8).ctypes.data < address + MEBI
    torch.cuda._sleep(A_WHILE)
    copies = [cupy.asarray(numpy.full(MEBI + value, value)) for value in range(20)]
    assert [(int(copy.min()), int(copy.max())) for copy in copies] == [(value, value) for value in range(20)]
    assert cupyx.empty_pinned(0).size == 0
    pool = cupy.get_default_pinned_memory_pool()
    assert pool.n_free_blocks() > 0
    pool.free_all_blocks()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] < 300 * MEBI
