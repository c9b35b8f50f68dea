from ortserve.training.optim import AdamWMode, FusedAdam

__all__ = ["AdamWMode", "FusedAdam"]
