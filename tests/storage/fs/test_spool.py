import io

from hypothesis import given
from hypothesis import strategies as st

from hloflow.storage.fs.spool import Spool

DATA = bytes(range(200))
RANGES = st.lists(st.tuples(st.integers(0, 210), st.integers(0, 80)))


def read(ranges, room):
    fetched = []

    class Counted(io.BytesIO):
        def readinto(self, buffer):
            start, count = self.tell(), super().readinto(buffer)
            fetched.extend(range(start, start + count))
            return count

    spool = Spool(room)
    reader = spool.open_read("url", lambda: Counted(DATA))
    for start, length in ranges:
        reader.seek(start)
        assert reader.read(length) == DATA[start : start + length]
    spool.close()
    return fetched


@given(RANGES)
def test_just_the_bytes_that_are_read_are_fetched_and_each_once(ranges):
    wanted = {n for start, length in ranges for n in range(start, min(start + length, len(DATA)))}
    assert sorted(read(ranges, room=len(DATA))) == sorted(wanted)


@given(RANGES)
def test_reads_are_right_when_there_is_no_more_room(ranges):
    assert len(read(ranges + ranges, room=0)) == 2 * len(read(ranges, room=0))
    read(ranges, room=50)


def test_whole_file_is_fetched_in_one_request():
    opened, data = [], DATA * 1000
    spool = Spool(len(data))
    reader = spool.open_read("url", lambda: opened.append(1) or io.BytesIO(data))
    opened.clear()
    assert io.BufferedReader(reader).read() == data and len(opened) == 1
    spool.close()
