"""``python -m ema_sidecar --version``."""

import argparse

import ema_sidecar

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m ema_sidecar", description=ema_sidecar.__doc__)
    version = f"ema_sidecar {ema_sidecar.__version__}"
    parser.add_argument("--version", action="version", version=version)
    parser.parse_args()
    parser.print_help()
