"""Mixture-of-experts layers in plain PyTorch, under the names of torch-ort's `ort_moe`.

Each module's `__all__` is its public API.
"""
