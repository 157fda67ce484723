"""An RK3588 in software: its two kernel drivers, its memory and its NPU cores."""
