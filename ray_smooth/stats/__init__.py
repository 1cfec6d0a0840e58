"""Per-channel statistics: accumulated on the device, merged over ranks and chunks, stored."""
