"""What methods are built from: buffers, averages, losses, routers."""
