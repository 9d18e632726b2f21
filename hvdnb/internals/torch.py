"""What hvdnb patches in PyTorch, and the private names that it uses."""

from hvdnb.internals.library import Library

TORCH = Library(
    "PyTorch",
    "Install a tested one: `pip install torch==2.13.0`.",
    patches={
        # The default group lasts as long as the worker, and every group is hvdnb's.
        "torch.distributed.distributed_c10d": (
            "init_process_group destroy_process_group monitored_barrier _new_process_group_helper "
            # A sweep's group of ranks has a default group of its own.
            "_world"
        ),
        # To know the wrappers, which have to be reset after a failed cell.
        "torch.nn.parallel.DistributedDataParallel": "_ddp_init_helper",
        # All ranks take a step, or none does.
        "torch.optim.Optimizer": "profile_hook_step",
        # To know whether a failed cell may have left gradients half done.
        "torch.autograd": "backward",
    },
    private_names={
        "torch._C._distributed_c10d": "_create_work_from_future",
        "torch.distributed.ProcessGroup": (
            "_allgather_base _reduce_scatter_base _get_backend _register_backend "
            "_set_default_backend"
        ),
        "torch.distributed.distributed_c10d": "_World _world",
        "torch.distributed.Work": "_source_rank",
        "torch.Tensor": "_backward_hooks _post_accumulate_grad_hooks",
        "torch.nn.Module": "_parameters _forward_hooks _forward_pre_hooks",
        "torch.nn.parallel.DistributedDataParallel": (
            "_update_process_group _module_parameters _join_config _comm_hooks"
        ),
        "torch.optim.Optimizer": "_patch_step_function",
    },
)
# Loading these takes seconds, so a test checks them and a worker does not.
TORCH_ON_DEMAND = Library(
    TORCH.name,
    TORCH.remedy,
    private_names={
        "torch.distributed.fsdp.FSDPModule": "_get_fsdp_state",
        "torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState": "_is_root _fsdp_param_groups",
        "torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam": "_unsharded_param",
        "torch.distributed.fsdp._fully_shard._fully_shard": (
            "_is_fsdp_managed_module _fsdp_use_orig_params"
        ),
        "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    },
)
