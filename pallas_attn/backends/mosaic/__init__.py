"""What the GPU kernels of every architecture share: all but how tiles move and multiply."""
