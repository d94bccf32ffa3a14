# TEMPORARY
from terrazzo.bundle.builder.build import check_rebuild
from terrazzo.bundle.store.folder import check_files

__all__ = ["check_files", "check_rebuild"]
