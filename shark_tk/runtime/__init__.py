"""Arrays, devices, launching and the disk cache. Never imports the compiler. Internal."""
