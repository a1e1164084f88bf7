"""Precast's own GPU arrays. The fake driver's memory is the process's, so values can be read."""


def test_views_are_numpys(run):
    run("""
        host = np.arange(4 * 6 * 8, dtype=np.int32).reshape(4, 6, 8)
        array, random = lane.upload(host), np.random.default_rng(0)
        parts = [1, -1, None, slice(None), slice(1, 3), slice(None, None, 2), slice(None, 0, -1)]
        shapes = [(-1,), (2, -1), (-1, 2), (-1, 1, 4), (2, -1, 2), (3, -1), (1, -1)]
        for _ in range(1000):
            key = [parts[i] for i in random.integers(len(parts), size=random.integers(3))]
            key.insert(random.integers(len(key) + 1), ...)
            wanted, view = host[tuple(key)], array[tuple(key)]
            if random.random() < 0.2:
                wanted, view = wanted.swapaxes(0, -1), view.swapaxes(0, -1)
            assert np.array_equal(view.get(), wanted), key
            assert view.is_contiguous == wanted.flags.c_contiguous, key
            shape = shapes[random.integers(len(shapes))]
            if wanted.size % -np.prod(shape) or not np.shares_memory(wanted.reshape(shape), host):
                pytest.raises(ValueError, view.reshape, shape)
            else:
                assert np.array_equal(view.reshape(shape).get(), wanted.reshape(shape)), key
        assert np.array_equal(array[1:, 2].view("int64").get(), host[1:, 2].view("int64"))
    """)


def test_a_matmul_runs_on_the_lane_and_a_graph_keeps_its_memory(run):
    printed, launches = run("""
        weight = precast.prepare(precast.quantize(np.ones((256, 512)), "int4"), "cuda:0")
        x = lane.empty((3, 513), "bfloat16")[:, 1:]  # which is copied to scratch
        captured = lane.capture(lambda: precast.matmul(x, weight))
        first = lane.scratch(1).address
        assert [buffer.size for buffer in captured.buffers] == [3 * 256 * 2]
        assert precast.matmul(x, weight).shape == (3, 256)
        assert lane.scratch(1).address == first != lane.scratch(2**20).address
        print(lane.stream.handle, first)
    """)
    stream, scratch = map(int, printed)
    ours = [launch for launch in launches if launch.stream == stream]
    assert [launch.kernel.partition("_")[0] for launch in ours] == ["gather", "matmul"] * 2
    assert all(scratch in launch.arguments for launch in ours)
