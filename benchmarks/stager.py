"""DCP's quickest way to copy a state: into memory that it keeps, pinned if the state is on a GPU."""

from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions


def reused(*, on_gpu: bool, shared: bool, in_background: bool = False) -> DefaultStager:
    options = {"use_pinned_memory": on_gpu, "use_non_blocking_copy": on_gpu}
    stager = DefaultStager(StagingOptions(use_shared_memory=shared, use_async_staging=in_background, **options))
    # torch 2.11 closes it after each save, which drops that memory and breaks the next save.
    stager._state_dict_stager.close = lambda: None
    return stager
