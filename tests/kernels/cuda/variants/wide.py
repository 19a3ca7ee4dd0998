from torchlinreg.kernels.cuda import backend

KERNELS = {"fit_wide"}
SIZES = [(100, rows, features, 5) for features in (640, 1001, 202) for rows in (16, 32, 64, 128, 9)]
SAMPLED = [size for size in SIZES if size[1] <= 32][:5]


def launch(problem):
    backend.fused_fit(problem, "dual")
