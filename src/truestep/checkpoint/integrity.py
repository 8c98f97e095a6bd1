"""Checking a torch archive against its checksums, which torch writes but never reads."""

import zipfile
from typing import IO

ZIP_MAGIC = b"PK\x03\x04"
_FOLDER_ATTRIBUTE = 0x10
_SCALAR_BYTES = 16


def verify_archive(file: IO[bytes], tensors: bool = True) -> None:
    """Raise unless every record is as it was written. Without `tensors`, those larger than a scalar are not read."""
    with zipfile.ZipFile(file) as archive:
        records = [record for record in archive.infolist() if not record.is_dir()]
        has_checksums = any(record.CRC for record in records)  # torch.save can be told to leave them out.
        for record in records:
            # torch takes a record with this attribute for a folder, and fills its tensor with whatever was in memory.
            if record.external_attr & _FOLDER_ATTRIBUTE:
                raise zipfile.BadZipFile(f"the record {record.filename!r} is marked as a folder")
            if record.compress_type == zipfile.ZIP_STORED and record.compress_size != record.file_size:
                raise zipfile.BadZipFile(f"the record {record.filename!r} has two different sizes")
            is_tensor = record.filename.split("/")[1:-1] == ["data"] and record.file_size > _SCALAR_BYTES
            with archive.open(record) as content:  # Compares the record's header with the directory's.
                if has_checksums and (tensors or not is_tensor):
                    while content.read(1 << 20):  # Compares the checksum at the end.
                        pass
