"""Fine-tunes `dash` on other footage. Only this package requires PyTorch."""
