"""The passes for warp roles, mbarriers and tensor maps."""
