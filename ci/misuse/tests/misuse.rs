//! The mistakes that other frameworks leave to the caller do not compile.

#[test]
fn safe_code_cannot_express_them() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
