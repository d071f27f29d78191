//! Metal, on Apple silicon. This and its `commands` are the files that only a Mac can test.

mod commands;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use candle_core::{Context, Error, Result, bail};
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSError, NSString};
use objc2_metal::*;

use self::commands::Commands;
use super::{ALIGNMENT, Driver, Graph, Language, Launch, Properties, locate};
use crate::gpu::abi::Address;
use crate::gpu::lock;

const SOURCE: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.metal"));
/// Metal doesn't say how many cores a GPU has, and its name does, roughly.
const CORES: [(&str, usize); 3] = [("Ultra", 64), ("Max", 32), ("Pro", 16)];
const FEWEST_CORES: usize = 8;

type Object<P> = Retained<ProtocolObject<P>>;

pub struct Apple {
    device: Object<dyn MTLDevice>,
    state: Mutex<State>,
}

struct State {
    commands: Commands,
    buffers: BTreeMap<Address, Object<dyn MTLBuffer>>,
    /// Kernels reach buffers by address, so Metal can't tell which they use, and is told to keep them all in memory.
    resident: Object<dyn MTLResidencySet>,
}

// SAFETY: Metal's objects may be used from any thread, one at a time, which the lock around this sees to.
unsafe impl Send for State {}

fn failure(what: &str, error: &NSError) -> Error {
    Error::msg(format!("Metal failed to {what}: {}", error.localizedDescription()))
}

/// From the M1 on. Intel Macs' GPUs and virtual machines' have no SIMD-group matrices.
fn find_device() -> Option<Object<dyn MTLDevice>> {
    MTLCopyAllDevices().to_vec().into_iter().find(|device| device.supportsFamily(MTLGPUFamily::Apple7))
}

fn compile(device: &ProtocolObject<dyn MTLDevice>) -> Result<Object<dyn MTLLibrary>> {
    let options = MTLCompileOptions::new();
    // A later version changes the address space of `this`.
    options.setLanguageVersion(MTLLanguageVersion::Version3_2);
    // The kernels rely on infinities, NaN and the sign of zero, and the fast `tanh` overflows.
    options.setMathMode(MTLMathMode::Safe);
    options.setMathFloatingPointFunctions(MTLMathFloatingPointFunctions::Precise);
    device
        .newLibraryWithSource_options_error(&NSString::from_str(SOURCE), Some(&options))
        .map_err(|error| failure("compile the kernels (--device cpu does without them)", &error))
}

impl Apple {
    /// A system that is too old counts, so that its error is shown and the CPU doesn't silently stand in.
    pub fn is_present() -> bool {
        autoreleasepool(|_| find_device().is_some())
    }

    pub fn open() -> Result<Self> {
        autoreleasepool(|_| {
            let device = find_device().context("Metal needs the GPU of an M1 or later, outside a virtual machine")?;
            if !objc2::available!(macos = 15) {
                bail!("the Metal kernels need macOS 15 or later: pass --device cpu");
            }
            let resident = device
                .newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new())
                .map_err(|error| failure("make a residency set", &error))?;
            resident.requestResidency();
            let queue = device.newCommandQueue().context("Metal failed to make a queue")?;
            queue.addResidencySet(&resident);
            let commands = Commands::new(queue, compile(&device)?);
            Ok(Self { device, state: Mutex::new(State { commands, buffers: BTreeMap::new(), resident }) })
        })
    }

    /// The state, once the GPU has finished all that it was given.
    fn idle(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        state.commands.finish()?;
        Ok(state)
    }

    fn with_bytes(&self, address: Address, len: usize, access: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut state = self.idle()?;
        let (buffer, offset) = locate(&mut state.buffers, (address, len), |buffer| buffer.length())?;
        // SAFETY: the buffer is shared with the host and has these bytes, the GPU is idle, and the lock is held.
        access(unsafe { std::slice::from_raw_parts_mut(buffer.contents().cast::<u8>().add(offset).as_ptr(), len) });
        Ok(())
    }
}

impl Driver for Apple {
    fn properties(&self) -> Properties {
        let name = autoreleasepool(|_| self.device.name().to_string());
        let cores = CORES.into_iter().find(|(class, _)| name.contains(class)).map_or(FEWEST_CORES, |(_, cores)| cores);
        let shared_bytes = self.device.maxThreadgroupMemoryLength();
        Properties { name, language: Language::Metal, multiprocessors: cores, shared_bytes, has_warpgroups: false }
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.device.recommendedMaxWorkingSetSize().saturating_sub(self.device.currentAllocatedSize() as u64))
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        // Metal would allow more, and then page or fail in the middle of a step.
        if bytes as u64 > self.free_memory()? {
            bail!("that is beyond the GPU's recommended working set");
        }
        if bytes > self.device.maxBufferLength() {
            bail!("a buffer can have at most {} MiB", self.device.maxBufferLength() >> 20);
        }
        autoreleasepool(|_| {
            let options = MTLResourceOptions::StorageModeShared | MTLResourceOptions::HazardTrackingModeUntracked;
            let buffer = self.device.newBufferWithLength_options(bytes.next_multiple_of(ALIGNMENT), options);
            let (buffer, mut state) = (buffer.context("out of memory")?, lock(&self.state));
            state.resident.addAllocation(ProtocolObject::from_ref(&*buffer));
            state.resident.commit();
            let address = Address(buffer.gpuAddress());
            state.buffers.insert(address, buffer);
            Ok(address)
        })
    }

    fn free(&self, address: Address) {
        let mut state = lock(&self.state);
        // The next call will report any failure.
        drop(state.commands.finish());
        autoreleasepool(|_| {
            if let Some(buffer) = state.buffers.remove(&address) {
                state.resident.removeAllocation(ProtocolObject::from_ref(&*buffer));
                state.resident.commit();
            }
        });
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.with_bytes(to, bytes.len(), |memory| memory.copy_from_slice(bytes))
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.with_bytes(from, bytes.len(), |memory| bytes.copy_from_slice(memory))
    }

    fn run(&self, launches: &[Launch]) -> Result<()> {
        lock(&self.state).commands.start(launches)
    }

    fn record(&self, _: &[Launch]) -> Result<Option<Box<dyn Graph>>> {
        Ok(None)
    }
}
