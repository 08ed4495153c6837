"""Seeded edits of a store or of exported originals, by a forger who knows the formats and lacks the key.

Each edit changes `files`, a dictionary of contents by relative path, and recomputes the checksums.
"""

import hashlib
import json
import zlib
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath

from mlvcd.codec.container import HEADER_BYTES, RECORD_BYTES, RECORD_STRUCT, compute_checksum
from mlvcd.store.layout import CLOCKS_NAME, LOCK_BACKUP_NAME
from mlvcd.store.ledger.pages import get_page_salt
from mlvcd.store.log import json_lines
from mlvcd.store.log.attestations import attest_entry, get_subject
from mlvcd.store.log.keys import DeviceKey
from mlvcd.store.log.seals import SealedLog
from mlvcd.store.manifest import MANIFEST
from mlvcd.store.segments.entries import SegmentSealEntry
from support.common import find_record_offsets

FORGER_KEY = DeviceKey()
SHIFT_SECONDS = [-86400, -3600, -1, 0.02, 60, 86400]


class _MemoryFile(bytearray):
    append = bytearray.extend

    def sync(self):
        pass


def pack_records(header, records):
    """`records` are (number, q, flags, payload) tuples."""
    content = bytearray(header)
    for number, q, flags, payload in records:
        fields = RECORD_STRUCT.pack(len(payload), q, flags | number << 8, 0)
        content += RECORD_STRUCT.pack(
            len(payload), q, flags | number << 8, compute_checksum(zlib.crc32(header), fields, payload)
        )
        content += payload
    return bytes(content)


def parse_records(content):
    offsets, records = find_record_offsets(content), []
    for start, stop in pairwise(offsets):
        if start + RECORD_BYTES <= stop <= len(content):
            _, q, flags, _ = RECORD_STRUCT.unpack_from(content, start)
            records.append((flags >> 8, q, flags & 0xFF, content[start + RECORD_BYTES : stop]))
    return records


class Forger:
    """`other_card` holds the files of another store that the same device has recorded."""

    def __init__(self, files, other_card, rng):
        self.files, self.other_card, self.rng = files, other_card, rng

    def apply_random_edit(self):
        """Return the edit's name. Retry with another edit until `files` has changed."""
        before = dict(self.files)
        while self.files == before:
            name = self.rng.choice(EDITS)
            with suppress(LookupError, ValueError):
                getattr(self, name)()
        return name

    def _choose_file(self, *suffixes):
        names = [
            name for name in sorted(self.files) if name.endswith(suffixes or "") and name != LOCK_BACKUP_NAME
        ]
        return self.rng.choice(names)

    def _choose_log(self):
        """Choose a journal or a ledger page. Prefer unclosed ones, which have an unsigned tail."""
        suffixes = self.rng.choice([(".journal",), (".journal", ".jsonl"), (".jsonl",)])
        names = [self._choose_file(*suffixes) for _ in range(3)]
        return min(names, key=lambda name: b'"type":"end"' in self.files[name])

    def _choose_stem(self):
        return self._choose_file(".mlvc").removesuffix(".mlvc")

    def _get_salt(self, name):
        if name.endswith(".jsonl"):
            return get_page_salt(int(PurePosixPath(name).stem))
        return json_lines.find_header_copy(self.files[name]) or b""

    def _read_entries(self, name):
        return list(json_lines.iterate_entries(self.files[name], self._get_salt(name)))

    def _write_entries(self, name, entries):
        salt = self._get_salt(name)
        self.files[name] = b"".join(json_lines.pack_entry(salt, entry) for entry in entries)

    def _choose_new_stem(self):
        newest = max(
            int(PurePosixPath(name).stem) for name in [self._choose_file(".mlvc") for _ in range(30)]
        )
        camera = self.rng.choice(["aaa", PurePosixPath(self._choose_stem()).parent])
        return f"{camera}/{self.rng.choice([1, self.rng.randint(1, newest), newest + 1, newest + 5]):08d}"

    def _redate_entry(self, entry):
        seconds, source = self.rng.choice(SHIFT_SECONDS), self.rng.choice(["gps", "system"])
        if "utc_ns" in entry:
            return {**entry, "utc_ns": entry["utc_ns"] + round(seconds * 1e9), "source": source}
        return {**entry, "clock": [entry["clock"][0] + seconds, source]}

    def _forge_entry(self, entries):
        """Return a modified copy of one of `entries`. Each entry type is equally likely."""
        kind = self.rng.choice(sorted({entry["type"] for entry in entries}))
        entry = self.rng.choice([entry for entry in entries if entry["type"] == kind])
        if "clock" in entry or "utc_ns" in entry:
            entry = self._redate_entry(entry)
        changes = {
            "frame": self.rng.choice([0, 3, 6, 7, 8, 50]),
            "frames": self.rng.choice([1, 7, 500]),
            "latitude": 1.5,
            "label": "forged",
            "id": self.rng.randint(1, 4),
            "boot": self.rng.choice([entry.get("boot"), "another-boot"]),
        }
        return entry | {
            name: value for name, value in changes.items() if name in entry and self.rng.random() < 0.6
        }

    def _forge_ledger_entry(self, entries):
        counter = int(PurePosixPath(self._choose_stem()).name)
        return self.rng.choice(
            [
                self._forge_entry(entries),
                self._forge_entry(
                    [entry for entry in entries if entry["type"] in ("ended", "event", "clock")]
                ),
                {"type": "deleted", "segments": [[counter, counter]], "reason": "quota"},
                {"type": "unlocked", "event": self.rng.randint(1, 3), "reason": "asked"},
            ]
        )

    # Files

    def remove_file(self):
        del self.files[self._choose_file()]

    def remove_segment(self):
        stem = self._choose_stem()
        del self.files[f"{stem}.mlvc"], self.files[f"{stem}.journal"]

    def remove_file_type(self):
        prefix = self.rng.choice(["", self._choose_file().partition("/")[0]])
        suffixes = self.rng.choice([".journal", ".jsonl", (".journal", ".jsonl"), (".json", ".jsonl"), ""])
        for name in [name for name in self.files if name.startswith(prefix) and name.endswith(suffixes)]:
            if prefix or suffixes:
                del self.files[name]

    def remove_segments_and_truncate_ledger(self):
        page, counter = self._choose_file(".jsonl"), int(PurePosixPath(self._choose_stem()).name)
        entries = self._read_entries(page)
        index = [entry.get("segment") for entry in entries].index(counter)
        self._write_entries(page, entries[:index])
        removed = {f"{counter + step:08d}" for step in range(self.rng.choice([1, 2, 4, 100]))}
        for name in [name for name in self.files if PurePosixPath(name).stem in removed and name != page]:
            del self.files[name]

    def add_unsigned_segment(self):
        header = self.files[self._choose_file(".mlvc")][:HEADER_BYTES].ljust(HEADER_BYTES, b"\0")
        records = [(n, 30, int(not n), b"forged") for n in range(self.rng.choice([1, 2, 10, 100]))]
        stem = self._choose_new_stem()
        self.files[f"{stem}.mlvc"] = pack_records(header, records)
        if self.rng.random() < 0.5:
            self.files[f"{stem}.journal"] = self.files[self._choose_file(".journal")]
            start, clock = self._read_entries(f"{stem}.journal")[:2]
            entries = [{**start, "header": header.hex()}, self._redate_entry(clock)]
            self.files[f"{stem}.journal"] = b"".join(
                json_lines.pack_entry(header, entry) for entry in entries
            )

    def add_copy_of_segment(self):
        source, target = self._choose_stem(), self._choose_new_stem()
        for suffix in (".mlvc", ".journal"):
            self.files[target + suffix] = self.files[source + suffix]

    def add_decoder(self):
        directory = self.rng.choice(["", f"{PurePosixPath(self._choose_stem()).parent}/"])
        self.files[directory + PurePosixPath(self._choose_file(".zip")).name] = b"another decoder"

    def add_video(self):
        self.files[self.rng.choice(["front.mp4", "watch-this.mp4"])] = b"another video"

    def swap_files(self):
        a = self._choose_file()
        b = self._choose_file(PurePosixPath(a).suffix)
        self.files[a], self.files[b] = self.files[b], self.files[a]

    def swap_segments(self):
        a, b = self._choose_stem(), self._choose_stem()
        for x, y in ((a + suffix, b + suffix) for suffix in (".mlvc", ".journal")):
            self.files[x], self.files[y] = self.files[y], self.files[x]

    def swap_with_other_card(self):
        stem = self.rng.choice(sorted(self.other_card)).rpartition(".")[0]
        self.files.update({name: data for name, data in self.other_card.items() if name.startswith(stem)})

    def truncate_file(self):
        name = self._choose_file()
        self.files[name] = self.files[name][: self.rng.randint(0, len(self.files[name]))]

    def truncate_segment_at_seal(self):
        stem = self._choose_stem()
        entries = self._read_entries(f"{stem}.journal")
        index = self.rng.choice([index for index, entry in enumerate(entries) if entry["type"] == "seal"])
        self._write_entries(f"{stem}.journal", entries[: index + 1])
        self.files[f"{stem}.mlvc"] = self.files[f"{stem}.mlvc"][: entries[index]["bytes"]]

    def redate_header(self):
        name = self._choose_file(".mlvc")
        header = self.files[name][:60].ljust(60, b"\0") + (1_790_000_000).to_bytes(4, "little")
        self.files[name] = pack_records(header, parse_records(self.files[name]))

    # Records

    def edit_records(self):
        name = self._choose_log().replace(".journal", ".mlvc")
        records = parse_records(self.files[name] if name.endswith(".mlvc") else b"")
        record = self.rng.choice([records[-1], self.rng.choice(records)])
        index, forged = records.index(record), (*record[:3], b"forged")
        records = self.rng.choice(
            [
                records[:index] + records[index + 1 :],
                [*records[:index], forged, *records[index + 1 :]],
                [*records, (records[-1][0] + self.rng.choice([1, 1, 9000]), *forged[1:])],
                [*records[:index], *reversed(records[index:])],
            ]
        )
        if self.rng.random() < 0.5:
            records = [(number, *record[1:]) for number, record in enumerate(records)]
        self.files[name] = pack_records(self.files[name][:HEADER_BYTES], records)

    # Entries

    def remove_entry(self):
        entries = self._read_entries(name := self._choose_log())
        entries.remove(self.rng.choice(entries))
        self._write_entries(name, entries)

    def add_entry(self):
        entries = self._read_entries(name := self._choose_log())
        entries.insert(self.rng.randint(0, len(entries)), self._forge_entry(entries))
        self._write_entries(name, entries)

    def append_entry(self):
        """Append after the last seal, sometimes behind a corrupt line, at which seal verification stops."""
        entries = self._read_entries(name := self._choose_log())
        entry = self._forge_ledger_entry(entries) if name.endswith(".jsonl") else self._forge_entry(entries)
        prefix = self.rng.choice([b"", b"", b"torn\n", b'{"type":"note","text":'])
        self.files[name] += prefix + json_lines.pack_entry(self._get_salt(name), entry)

    def add_ledger_page(self):
        entries = self._read_entries(page := self._choose_file(".jsonl"))
        number = self.rng.choice([0, int(PurePosixPath(page).stem) + 1])
        line = json_lines.pack_entry(get_page_salt(number), self._forge_ledger_entry(entries))
        if self.rng.random() < 0.5:  # readers search for the first type, and JSON keeps the last
            body = b'{"type":"event",' + line[1 : line.rindex(b',"crc"')]
            line = body + b',"crc":"%08x"}\n' % zlib.crc32(get_page_salt(number) + body)
        self.files[f"ledger.d/{number:08d}.jsonl"] = line

    def swap_entries(self):
        entries = self._read_entries(name := self._choose_log())
        a, b = (entries.index(self.rng.choice(entries)) for _ in range(2))
        entries[a], entries[b] = entries[b], entries[a]
        self._write_entries(name, entries)

    def truncate_entries(self):
        entries = self._read_entries(name := self._choose_log())
        self._write_entries(name, entries[: self.rng.randint(0, len(entries))])

    def redate_entry(self):
        entries = self._read_entries(name := self._choose_log())
        index = self.rng.choice([i for i, entry in enumerate(entries) if {"clock", "utc_ns"} & entry.keys()])
        entries[index] = self._redate_entry(entries[index])
        self._write_entries(name, entries)

    def resign_log(self):
        """Sign with the forger's key. The start entry names either that key or the device's."""
        entries = self._read_entries(name := self._choose_log())
        content = self.files.get(name.replace(".journal", ".mlvc"), b"")
        if self.rng.random() < 0.7:
            entries[0]["key"] = FORGER_KEY.public_key
        log = SealedLog(_MemoryFile(), self._get_salt(name), FORGER_KEY)
        for entry in entries:
            if entry["type"] != "seal":
                log.append_entries(self._redate_entry(entry) if entry["type"] == "clock" else entry)
            elif "bytes" in entry:
                digest = hashlib.sha256(content[: entry["bytes"]]).digest()
                log.write_seal(SegmentSealEntry(entry["bytes"], entry["frames"]), digest)
            else:
                log.write_seal()
        self.files[name] = bytes(log.file)

    # The metadata of an export

    def _replace_attestation(self, manifest, entry):
        """Randomly keep, remove or re-sign the attestation of `entry`."""
        subject, action = get_subject(entry), self.rng.choice(["keep", "remove", "resign"])
        if action == "remove":
            manifest["attestations"].pop(subject, None)
        elif action == "resign":
            manifest["attestations"][subject] = attest_entry(entry, FORGER_KEY)["attestation"]
        self.files[MANIFEST] = json.dumps(manifest).encode()

    def redate_boot(self):
        clocks = json.loads(self.files[CLOCKS_NAME])
        boot = self.rng.choice(sorted(clocks))
        entry = self._redate_entry({"type": "clock", "boot": boot, "clock": clocks.pop(boot)})
        self.files[CLOCKS_NAME] = json.dumps(
            clocks | self.rng.choice([{}, *[{boot: entry["clock"]}] * 3])
        ).encode()
        self._replace_attestation(json.loads(self.files[MANIFEST]), entry)

    def edit_exported_event(self):
        manifest = json.loads(self.files[MANIFEST])
        entry = self._forge_entry([self.rng.choice(manifest["events"])])
        others = [event for event in manifest["events"] if event["id"] != entry["id"]]
        manifest["events"] = others + self.rng.choice([[], [entry], [entry]])
        self._replace_attestation(manifest, entry)

    def update_manifest(self):
        """Update the manifest's file hashes to match the edits."""
        with suppress(KeyError, TypeError, ValueError):
            hashes = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
            del hashes[MANIFEST]
            self.files[MANIFEST] = json.dumps(json.loads(self.files[MANIFEST]) | {"files": hashes}).encode()


_VERBS = ("remove", "add", "append", "swap", "truncate", "redate", "resign", "edit")
EDITS = [name for name in vars(Forger) if name.startswith(_VERBS)]
