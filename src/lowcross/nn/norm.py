"""BatchNorm that accepts every batch."""

from torch import Tensor, nn


class BatchNorm(nn.BatchNorm1d):
    """BatchNorm on (rows, width). A lone row has no variance, so it takes the running statistics."""

    def uses_batch(self, rows: int) -> bool:
        """Whether a batch of this many rows is normalised by its own statistics."""
        return self.training and rows > 1

    def scale(self) -> Tensor:
        """What each input is multiplied by in evaluation mode."""
        assert self.running_var is not None
        scale = (self.running_var + self.eps).rsqrt()
        return scale * self.weight if self.affine else scale

    def forward(self, x: Tensor) -> Tensor:
        if self.uses_batch(x.shape[0]):  # `len` would fix the batch's size in an export
            return super().forward(x)
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, training=False, eps=self.eps
        )
