"""`make gpu-check`: prove the GPU path where it is to run. Nothing here is public."""
