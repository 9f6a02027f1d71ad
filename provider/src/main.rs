// The system allocator stays: mimalloc takes idle memory past its 20 MiB target.
fn main() -> std::process::ExitCode {
    diskward::cli::main()
}
