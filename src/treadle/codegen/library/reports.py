"""Emits a library's `_wait` function, which returns the checks that failed in GPU kernels."""

from treadle.codegen.library.abi import Status
from treadle.codegen.library.devices import REPORT, SESSION, Driver
from treadle.codegen.library.writer import Unit, Writer, i32
from treadle.codegen.llvm.builder import I32, I64, POINTER
from treadle.ir.stmt import CHECK_STATUS, DETAIL_WORDS


def define_wait(unit: Unit, driver: Driver, opening: Writer, explain: Writer) -> Writer:
    """`status wait(device_id, stream, message)`."""
    collect = _define_collection(unit, driver, explain)
    b = unit.function("wait", I32, POINTER, POINTER)
    device_id, stream, _ = b.args
    session = b.slot(SESSION.type)
    b.require(opening, session, device_id, stream)
    status = b.run(collect, session, b.message)
    driver.close(b)
    b.ret(status)
    return b


def _define_collection(unit: Unit, driver: Driver, explain: Writer) -> Writer:
    b = unit.function("collect", POINTER, POINTER)
    session, detail = b.args[0], b.slot(I64, DETAIL_WORDS)
    driver.wait(b, session)
    with driver.each_report(b, session) as report:
        memory = b.get(report, REPORT, "memory")
        driver.read_report(b, session, memory, detail)
        number = b.trunc(b.word(detail, CHECK_STATUS), I32)
        with b.when(b.test(number, "!=", 0)):
            driver.clear_report(b, session, memory)
            status = b.add(b.get(report, REPORT, "first"), b.sub(number, i32(1)))
            b.run(explain, status, detail, None, None, b.message)
            b.ret(i32(Status.CHECK_FAILED))
    return b.succeed()
