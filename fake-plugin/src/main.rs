fn main() -> std::process::ExitCode {
    fake_plugin::main()
}
