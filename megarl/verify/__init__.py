"""`megarl verify`: compares a layout, on this hardware, with plain transformers."""
