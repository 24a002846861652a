"""What ptxas and the emulator say of the default schedules for a GPU. It needs none."""
