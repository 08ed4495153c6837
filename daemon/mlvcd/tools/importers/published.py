"""The MLVC checkpoints that Microsoft publishes."""

BASE_URL = "https://mlvideopub.blob.core.windows.net/mlvc/models/"
# The file name and SHA-256, by model name.
PUBLISHED_CHECKPOINTS = {
    "mlvc-s": ("mlvc-s-psnr-v1.ckpt", "1b86b757ddb115342293efb57719d6216c6ee2e459ae796ec41723b5c05ca896"),
    "mlvc": ("mlvc-psnr-v1.ckpt", "834adaab680837c4106a9bb62e5778b3f13729b4fe6f751797e0747214f5cca1"),
    "mlvc-s-perceptual": (
        "mlvc-s-perceptual-v1.ckpt",
        "cfe12eed07b00cdb98c0cd07136797f3b49e8d52f7b6bd3b81cf0a5312a4aa7c",
    ),
    "mlvc-perceptual": (
        "mlvc-perceptual-v1.ckpt",
        "0ba781769a12ae40548d3f6f92e56594510b926bf72ddb92717c7ebccde4723e",
    ),
}
