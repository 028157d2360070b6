//! A DICOM file, through a whole conversion.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| dwell_fuzz_slides::convert(data, true));
