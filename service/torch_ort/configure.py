"""`python -m torch_ort.configure`, which install scripts for torch-ort-infer run. There is nothing to compile."""

from ortserve.cli.install_check import check_install

if __name__ == "__main__":
    check_install()
