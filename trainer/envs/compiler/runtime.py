"""The LLVM that all compiled environments share: seeding, PCG64, and the loop over them."""

from trainer.envs.compiler import rows
from trainer.envs.compiler.code import Code
from trainer.envs.compiler.types import WORD

# The words of a job, which is all that `step_all` is given.
ROWS, ROW_SIZE, FIRST, N_ENVS, POOL, PORTS, WATCHED, SNAPSHOT, JOB_WORDS = range(9)
# What `step` returns, and `reset` returns the first or the last of.
GOES_ON, ENDED, FAILED = 0, 1, -1
CROWDED = 1 << 32  # added to the result of `step_all`: some heap is over a quarter full

ENTRY = "ptr %row, ptr %pool, ptr %ports, i64 %env"
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645 - (1 << 128)

_FIXED = f"""
define internal void @own.fail(ptr %row, i64 %index, i64 %a, i64 %b) cold noinline nounwind {{
  %first = getelementptr i8, ptr %row, i64 {rows.FAILURE}
  %second = getelementptr i64, ptr %first, i64 1
  %third = getelementptr i64, ptr %first, i64 2
  store i64 %index, ptr %first
  store i64 %a, ptr %second
  store i64 %b, ptr %third
  ret void
}}

; A power that wraps around, and whether it did.
define internal i64 @own.power(i64 %base, i64 %exponent, ptr %overflowed) nounwind {{
entry:
  store i64 0, ptr %overflowed
  br label %test
test:
  %result = phi i64 [1, %entry], [%next, %body]
  %factor = phi i64 [%base, %entry], [%square, %body]
  %rest = phi i64 [%exponent, %entry], [%half, %body]
  %is_done = icmp eq i64 %rest, 0
  br i1 %is_done, label %done, label %body
body:
  %is_odd = trunc i64 %rest to i1
  %taken = select i1 %is_odd, i64 %factor, i64 1
  %product = call {{i64, i1}} @llvm.smul.with.overflow.i64(i64 %result, i64 %taken)
  %next = extractvalue {{i64, i1}} %product, 0
  %half = lshr i64 %rest, 1
  %is_last = icmp eq i64 %half, 0
  %squared = select i1 %is_last, i64 1, i64 %factor
  %pair = call {{i64, i1}} @llvm.smul.with.overflow.i64(i64 %squared, i64 %squared)
  %square = extractvalue {{i64, i1}} %pair, 0
  %first = extractvalue {{i64, i1}} %product, 1
  %second = extractvalue {{i64, i1}} %pair, 1
  %either = or i1 %first, %second
  %before = load i64, ptr %overflowed
  %now = select i1 %either, i64 1, i64 %before
  store i64 %now, ptr %overflowed
  br label %test
done:
  ret i64 %result
}}

; PCG64 (O'Neill, 2014): a 128-bit congruential step, and then XSL RR.
define internal i64 @own.next64(ptr %state) nounwind {{
  %old = load i128, ptr %state, align 8
  %place = getelementptr i8, ptr %state, i64 16
  %increment = load i128, ptr %place, align 8
  %product = mul i128 %old, {_PCG_MULTIPLIER}
  %new = add i128 %product, %increment
  store i128 %new, ptr %state, align 8
  %shifted = lshr i128 %new, 64
  %high = trunc i128 %shifted to i64
  %low = trunc i128 %new to i64
  %mixed = xor i64 %high, %low
  %turn = lshr i64 %high, 58
  %result = call i64 @llvm.fshr.i64(i64 %mixed, i64 %mixed, i64 %turn)
  ret i64 %result
}}

define internal i32 @own.next32(ptr %state) nounwind {{
  %flag = getelementptr i8, ptr %state, i64 32
  %spare = getelementptr i8, ptr %state, i64 40
  %held = load i64, ptr %flag
  %has_spare = icmp ne i64 %held, 0
  br i1 %has_spare, label %take, label %draw
take:
  store i64 0, ptr %flag
  %kept = load i64, ptr %spare
  %second = trunc i64 %kept to i32
  ret i32 %second
draw:
  %both = call i64 @own.next64(ptr %state)
  %high = lshr i64 %both, 32
  store i64 1, ptr %flag
  store i64 %high, ptr %spare
  %first = trunc i64 %both to i32
  ret i32 %first
}}

define internal double @own.next_double(ptr %state) nounwind {{
  %bits = call i64 @own.next64(ptr %state)
  %top = lshr i64 %bits, 11
  %whole = sitofp i64 %top to double
  %result = fmul double %whole, 0x3CA0000000000000
  ret double %result
}}
"""
_DECLARATIONS = {
    "llvm.fshr.i64": "declare i64 @llvm.fshr.i64(i64, i64, i64)",
    "llvm.smul.with.overflow.i64": "declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)",
}


def shared_functions(declarations: dict[str, str], has_reset: bool) -> list[str]:
    declarations.update(_DECLARATIONS)
    return [
        _FIXED,
        _derive_seed(Code(declarations)),
        _seed(Code(declarations)),
        _step_all(Code(declarations), has_reset),
    ]


def _signed(number: int, bits: int) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _folded(code: Code, word: str, x: str, shift: int) -> str:
    return code.get(f"xor {word} {x}, {code.get(f'lshr {word} {x}, {shift}')}")


def _derive_seed(code: Code) -> str:
    """`trainer.system.seeds.derive_seed`, of three parts."""
    x = "0"
    for part in ("%seed", "%env", "%episode"):
        x = str(code.add(code.add(x, part), _signed(0x9E3779B97F4A7C15, 64)))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = str(code.multiply(_folded(code, "i64", x, shift), _signed(factor, 64)))
        x = _folded(code, "i64", x, 31)
    code.do(f"ret i64 {code.get(f'lshr i64 {x}, 33')}")
    return code.text("internal i64 @own.derive_seed(i64 %seed, i64 %env, i64 %episode)")


def _seed(code: Code) -> str:
    """The state of `PCG64(SeedSequence(seed))`."""
    key, multiplier = 0x43B0D7E5, 0x931E8875

    def times(x: str, factor: int) -> str:
        return code.get(f"mul i32 {x}, {_signed(factor, 32)}")

    def hashed(x: str) -> str:
        nonlocal key
        x = code.get(f"xor i32 {x}, {_signed(key, 32)}")
        key = key * multiplier % 2**32
        return _folded(code, "i32", times(x, key), 16)

    halves = [code.get(f"trunc i64 {x} to i32") for x in ("%seed", code.get("lshr i64 %seed, 32"))]
    pool = [hashed(x) for x in (*halves, "0", "0")]
    for source in range(4):
        for target in range(4):
            if source != target:
                left, right = (
                    times(pool[target], 0xCA01F9DD),
                    times(hashed(pool[source]), 0x4973F715),
                )
                pool[target] = _folded(code, "i32", code.get(f"sub i32 {left}, {right}"), 16)
    key, multiplier = 0x8B51F9DD, 0x58F38DED
    start, stream = "0", "0"
    for place, shift in enumerate((64, 96, 0, 32) * 2):
        wide = code.get(f"zext i32 {hashed(pool[place % 4])} to i128")
        part = code.get(f"shl i128 {wide}, {shift}")
        if place < 4:
            start = code.get(f"or i128 {start}, {part}")
        else:
            stream = code.get(f"or i128 {stream}, {part}")
    increment = code.get(f"or i128 {code.get(f'shl i128 {stream}, 1')}, 1")
    code.do(f"store i128 {code.get(f'add i128 {increment}, {start}')}, ptr %state, align 8")
    code.do(f"store i128 {increment}, ptr {code.at('%state', 16)}, align 8")
    code.clear_bytes(code.at("%state", 32), 2 * WORD)
    code.call("i64", "own.next64", "ptr %state")
    code.do("ret void")
    return code.text("internal void @own.seed(ptr %state, i64 %seed)")


def _step_all(code: Code, has_reset: bool) -> str:
    """Step a job's environments. Returns how many ended, or for one that failed, -1 - its index."""

    def job(word: int, kind: str = "i64") -> str:
        return code.read(kind, "%job", WORD * word)

    def run(entry: str) -> str:
        status = code.call("i64", entry, *arguments)
        with code.when(str(code.compare("eq", status, FAILED))):
            code.do(f"ret i64 {code.subtract(-1, env)}")
            code.block = code.new_block()
        return status

    result = code.scratch(WORD)
    code.write("i64", 0, result)
    with code.counting(job(N_ENVS)) as number:
        env = code.add(job(FIRST), number)
        row = code.at(job(ROWS, "ptr"), code.multiply(env, job(ROW_SIZE)))
        arguments = (
            f"ptr {row}",
            f"ptr {job(POOL, 'ptr')}",
            f"ptr {job(PORTS, 'ptr')}",
            f"i64 {env}",
        )
        with code.when(str(code.compare("eq", env, job(WATCHED)))):
            used = code.distance(row, code.read("ptr", row, rows.TOP))
            code.copy_bytes(job(SNAPSHOT, "ptr"), row, used)
        with code.when(str(code.compare("eq", run("own.step"), ENDED))):
            code.write("i64", code.add(code.read("i64", result), 1), result)
            if has_reset:
                run("own.reset")
        top, due = (code.read("i64", row, offset) for offset in (rows.TOP, rows.COLLECT_AT))
        with code.when(str(code.compare("sgt", top, due))):
            crowded = code.multiply(code.call("i64", "own.collect", f"ptr {row}"), CROWDED)
            code.write("i64", code.get(f"or i64 {code.read('i64', result)}, {crowded}"), result)
    code.do(f"ret i64 {code.read('i64', result)}")
    return code.text("i64 @step_all(ptr noalias %job)")
