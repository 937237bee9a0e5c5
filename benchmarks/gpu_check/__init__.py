"""`make gpu-check`. The parent process never imports torch, so a GPU fault cannot hang it."""
