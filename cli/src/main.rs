//! The `flopgate` binary.

/// Records are thousands of small strings, which the system allocator handles a fifth more slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let code = flopgate::main(std::env::args_os().collect());
    // Everything is flushed. An ordinary exit would hand pages back one by one, for a tenth of an `evaluate`.
    signal_hook::low_level::exit(code.into());
}
