"""The kernel for a model's predictions, residuals and scores. It reads the data once."""

from ..simd.job import VECTOR_BYTES
from ..simd.stage import ask_at, call_at, stage
from ..simd.vector import LANES, Vectors, address_of, doubles, integers, splat
from .record import CENTRE, COEF, INTERCEPT, LEVEL, OPERAND_COUNT, OUT, WEIGHTS, Evaluation, Y


@stage
def locate(job: Evaluation, work: Vectors, block: int) -> int:
    """Put the addresses of a block's first line at the start of the work space. Returns how many lines it has."""
    bases, table, axes = integers(work), integers(job), integers(job.axes)
    position, first = block // job.blocks, block % job.blocks * job.tile_lines
    for operand in range(OPERAND_COUNT):
        bases[operand] = table[operand] + first * table[OPERAND_COUNT + operand]
    bases[OUT] += position * job.out_position
    rest = integers(job.index)[position] if job.index else job.start + position
    for _ in range(job.axis_count):
        rest, i = divmod(rest, axes[0])
        for operand in range(OUT):
            bases[operand] += i * axes[1 + operand]
        axes = axes + (1 + OUT)
    return min(job.tile_lines, job.lines - first)


@stage
def write_tile(job: Evaluation, work: Vectors, item: int, row: int, rows: int, lines: int) -> None:
    level, step, residuals, own_fits = doubles(work + job.at_level), job.step, job.y, job.fits
    for line in range(lines):
        rise, y = work + (job.at_rise + line * step), work + (job.at_y + line * step)
        bases, base = work + (job.at_base + line * step), splat(level[2 * line])
        offset = 0.0 if own_fits else level[2 * line + 1]
        for v in range((rows + LANES - 1) // LANES):
            base = bases[v] if own_fits else base
            rise[v] = (y[v] - base) - (rise[v] + offset) if residuals else (rise[v] + offset) + base
    tile, out = address_of(work + job.at_rise), integers(work)[OUT] + row * job.out_row
    if job.out_row >= job.out_line:
        call_at(job.copy_out, (tile, 8, step * VECTOR_BYTES, out, job.out_row, rows, lines))
    else:
        call_at(job.copy_out, (tile, step * VECTOR_BYTES, 8, out, job.out_line, lines, rows))


@stage
def evaluate(job: Evaluation, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive items."""
    bases, step = integers(work), job.step * VECTOR_BYTES
    for item in range(task * job.task_size, min((task + 1) * job.task_size, job.items)):
        block, segment = divmod(item, job.segments)
        lines, start = locate(job, work, block), segment * job.segment_rows
        if job.intercept and segment == 0 and not job.fits:
            fits = bases[COEF], bases[CENTRE], bases[LEVEL], bases[INTERCEPT]
            steps = job.coef_line, job.centre_line, job.level_line, job.intercept_line
            if ask_at(job.any_edited, (*fits, *steps, lines, job.features, job.tolerance)):
                job.edited = 1
        if job.edited or job.unknown_label:
            return
        level, stop = address_of(work + job.at_level), min(start + job.segment_rows, job.rows)
        call_at(job.copy_model, (bases[LEVEL], job.level_line, job.level_step, level, 16, lines, 2))
        for row in range(start, stop, job.tile_rows):
            rows = min(job.tile_rows, stop - row)
            call_at(job.find_rise, (job, work, row, rows, lines))
            if job.y:
                y, out = bases[Y] + row * job.y_row, address_of(work + job.at_y)
                call_at(job.copy_y, (y, job.y_line, job.y_row, out, step, lines, rows))
            if job.weights:
                weights, out = bases[WEIGHTS] + row * job.weights_row, address_of(work + job.at_weights)
                own = lines if job.weights_line else 1
                call_at(job.copy_weights, (weights, job.weights_line, job.weights_row, out, step, own, rows))
            call_at(job.use_tile, (job, work, item, row, rows, lines))
