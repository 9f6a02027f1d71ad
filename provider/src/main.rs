fn main() -> std::process::ExitCode {
    diskward::cli::main()
}
