"""Real processes over gloo on loopback. Starting them is slow, so each launch runs several cases."""

from concurrent.futures import ThreadPoolExecutor

from harness import finish, start_python


def launch(size, folder, *cases):
    code, store = "import distributed_cases; distributed_cases.main()", folder / f"store-{size}"
    ranks = [
        start_python(code, rank, size, store, folder, *cases, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
        for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        for output in pool.map(finish, ranks):
            assert [line for line in output.splitlines() if line in cases] == list(cases)


def test_sharded_parameters(tmp_path):
    launch(
        2,
        tmp_path,
        "fsdp",
        "tensor_parallel",
        "partial_gradients",
        "gradients_that_differ_by_rank",
        "collectives_and_skips",
        "muon_shares_the_work",
        "soap_and_stacked_muon",
        "clip_grad_norm",
        "step_in_backward",
    )


def test_replicated_parameters(tmp_path):
    launch(
        2,
        tmp_path,
        "ddp_replicas_stay_identical",
        "ddp_averages_pooled_gradients",
        "zero_redundancy",
        "modes_and_totals_among_ranks",
    )


def test_meshes_of_two_dimensions(tmp_path):
    launch(4, tmp_path, "two_dimensional", "process_group")


def test_checkpoints_move_between_world_sizes(tmp_path):
    launch(2, tmp_path, "fresh_state_dicts", "full_state_into_shards", "save")
    launch(1, tmp_path, "resume")
    launch(3, tmp_path, "resume", "torch_checkpoint_with_our_options")
