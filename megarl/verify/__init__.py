"""`megarl verify`: this layout, on this hardware, against plain transformers."""
