"""The rewrites: fuse, page, route and trim."""
