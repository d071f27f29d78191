//! Runs the kernels' own sources on the CPU, through `gpu/emulator`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

use candle_core::{Error, Result, bail};
use memmap2::MmapMut;

use super::{Driver, Graph, Language, Launch, Properties, locate};
use crate::gpu::abi::Address;
use crate::gpu::lock;

const MEMORY_BYTES: usize = 1 << 30;
/// What memory holds before it is written: NaN in every float format, and -1 as an index.
const POISON: u8 = 0xff;
/// Poisoned bytes after each allocation, which must be the same when it is freed.
const FENCE: usize = 4096;

macro_rules! entries {
    ($($entry:ident),*) => {
        unsafe extern "C" {$(
            fn $entry(
                name: *const c_char,
                grid: &[u32; 3],
                shared_bytes: usize,
                args: *const u8,
                args_bytes: usize,
                backwards: bool,
            ) -> *const c_char;
        )*}
    };
}

entries!(tallow_emulate_cuda, tallow_emulate_metal);

/// The kinds of GPU that take different paths through the kernels.
#[derive(Clone, Copy, PartialEq)]
pub enum Chip {
    Ampere,
    Hopper,
    Apple,
}

impl Chip {
    pub const ALL: [Self; 3] = [Self::Ampere, Self::Hopper, Self::Apple];

    fn language(self) -> Language {
        if self == Self::Apple { Language::Metal } else { Language::Cuda }
    }
}

pub struct Emulator {
    mode: Mode,
    allocations: Mutex<BTreeMap<Address, MmapMut>>,
}

#[derive(Clone, Copy)]
struct Mode {
    chip: Chip,
    backwards: bool,
}

struct Recording {
    launches: Vec<Launch>,
    mode: Mode,
}

impl Emulator {
    pub fn new(chip: Chip, backwards: bool) -> Self {
        Self { mode: Mode { chip, backwards }, allocations: Mutex::default() }
    }

    fn with_bytes(&self, address: Address, len: usize, access: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut allocations = lock(&self.allocations);
        let (memory, offset) = locate(&mut allocations, (address, len), |memory| memory.len() - FENCE)?;
        access(&mut memory[offset..][..len]);
        Ok(())
    }
}

impl Driver for Emulator {
    /// As small as a GPU can be, so that small shapes take the paths of large ones.
    fn properties(&self) -> Properties {
        let chip = self.mode.chip;
        let (name, shared_bytes) = match chip {
            Chip::Ampere => ("the CUDA emulator", 99 << 10),
            Chip::Hopper => ("the Hopper emulator", 227 << 10),
            Chip::Apple => ("the Metal emulator", 32 << 10),
        };
        let (language, has_warpgroups) = (chip.language(), chip == Chip::Hopper);
        Properties { name: name.into(), language, multiprocessors: 4, shared_bytes, has_warpgroups }
    }

    fn free_memory(&self) -> Result<u64> {
        let used = lock(&self.allocations).values().map(|memory| memory.len()).sum();
        Ok(MEMORY_BYTES.saturating_sub(used) as u64)
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        if bytes as u64 > self.free_memory()? {
            bail!("out of memory");
        }
        let mut memory = MmapMut::map_anon(bytes + FENCE)?;
        memory.fill(POISON);
        let address = Address(memory.as_mut_ptr().expose_provenance() as u64);
        lock(&self.allocations).insert(address, memory);
        Ok(address)
    }

    fn free(&self, address: Address) {
        let memory = lock(&self.allocations).remove(&address);
        let is_intact = |memory: MmapMut| memory[memory.len() - FENCE..].iter().all(|&byte| byte == POISON);
        assert!(memory.is_some_and(is_intact), "a kernel wrote past the end of an allocation");
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.with_bytes(to, bytes.len(), |memory| memory.copy_from_slice(bytes))
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.with_bytes(from, bytes.len(), |memory| bytes.copy_from_slice(memory))
    }

    fn run(&self, launches: &[Launch]) -> Result<()> {
        launches.iter().try_for_each(|launch| emulate(launch, self.mode))
    }

    fn record(&self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>> {
        let has_graphs = self.mode.chip.language() == Language::Cuda;
        Ok(has_graphs.then(|| Box::new(Recording { launches: launches.to_vec(), mode: self.mode }) as _))
    }
}

impl Graph for Recording {
    fn replay(&self) -> Result<()> {
        self.launches.iter().try_for_each(|launch| emulate(launch, self.mode))
    }
}

fn emulate(Launch { kernel, grid, shared_bytes, args, .. }: &Launch, mode: Mode) -> Result<()> {
    let entry = match mode.chip.language() {
        Language::Cuda => tallow_emulate_cuda,
        Language::Metal => tallow_emulate_metal,
    };
    let name = CString::new(*kernel).map_err(Error::wrap)?;
    // SAFETY: the size of the arguments is checked there, and the addresses in them are of live allocations, which
    // the back end has sized for the shapes that it checked.
    let fault = unsafe { entry(name.as_ptr(), grid, *shared_bytes, args.as_ptr(), args.len(), mode.backwards) };
    if fault.is_null() {
        return Ok(());
    }
    // SAFETY: a fault is a string literal.
    bail!("in kernel {kernel}: {}", unsafe { CStr::from_ptr(fault) }.to_string_lossy())
}
