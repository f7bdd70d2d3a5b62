package millrace;

import io.aeron.Aeron;
import io.aeron.ExclusivePublication;
import io.aeron.Image;
import io.aeron.Subscription;
import io.aeron.archive.Archive;
import io.aeron.archive.ArchiveThreadingMode;
import io.aeron.archive.client.AeronArchive;
import io.aeron.archive.codecs.SourceLocation;
import io.aeron.archive.status.RecordingPos;
import io.aeron.driver.MediaDriver;
import io.aeron.driver.ThreadingMode;
import io.aeron.logbuffer.ControlledFragmentHandler;
import io.aeron.logbuffer.FragmentHandler;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.function.BooleanSupplier;
import java.util.function.IntSupplier;
import org.agrona.concurrent.UnsafeBuffer;

/**
 * The measurement of measure.rs, for Aeron IPC. It prints the median and the 99th percentile in
 * nanoseconds, and the events in a second.
 *
 * <p>The process starts on the server's core, where one thread spins for the driver and for the
 * relay or the Archive. The main thread then moves to the client's core.
 */
public final class AeronRace {
  private static final int EVENT_BYTES = 256;
  private static final int IN_FLIGHT = 4096;
  private static final int BURST = 256;
  private static final int TIMED_EVENTS = 100_000;
  private static final long PAUSE_NS = 10_000;
  private static final long RATE_TIME_NS = 1_000_000_000;
  private static final long TIMEOUT_MS = 60_000;
  private static final String CHANNEL = "aeron:ipc?term-length=16m";
  private static final int OUT = 1;
  private static final int BACK = 2;

  /** What the server's thread does beside the driver's work. */
  private static volatile Runnable serverStep = () -> {};

  private final ExclusivePublication publication;
  private final Image image;
  private final UnsafeBuffer event = new UnsafeBuffer(ByteBuffer.allocateDirect(EVENT_BYTES));
  private long sent;
  private long received;
  private final FragmentHandler check =
      (buffer, at, length, header) -> {
        if (length != EVENT_BYTES || buffer.getLong(at) != received++) {
          fail("an event was lost or repeated");
        }
      };

  private AeronRace(ExclusivePublication publication, Image image) {
    this.publication = publication;
    this.image = image;
  }

  /** Takes the mode, the client's core, and a folder for the Archive. */
  public static void main(String[] arguments) throws Exception {
    startDaemon(AeronRace::failLater);
    var context = new MediaDriver.Context().threadingMode(ThreadingMode.INVOKER);
    context.aeronDirectoryName(context.aeronDirectoryName() + "-race").termBufferSparseFile(false);
    var driver = MediaDriver.launch(context.dirDeleteOnStart(true));
    startDaemon(() -> serve(driver));
    var aeron = Aeron.connect(new Aeron.Context().aeronDirectoryName(driver.aeronDirectoryName()));
    var publication = aeron.addExclusivePublication(CHANNEL, OUT);
    var subscription =
        switch (arguments[0]) {
          case "direct" -> aeron.addSubscription(CHANNEL, OUT);
          case "relayed" -> relay(aeron);
          default -> archive(driver, aeron, publication, Path.of(arguments[2]));
        };
    var race = new AeronRace(publication, imageOf(subscription));
    await(publication::isConnected);
    var thread = Files.readSymbolicLink(Path.of("/proc/thread-self")).getFileName().toString();
    if (new ProcessBuilder("taskset", "-pc", arguments[1], thread).start().waitFor() != 0) {
      fail("cannot move to the client's core");
    }
    race.latencies();
    race.rate();
    var times = race.latencies();
    System.out.println(
        times[times.length / 2] + " " + times[times.length * 99 / 100] + " " + race.rate());
    context.deleteDirectory();
    Runtime.getRuntime().halt(0);
  }

  private static void serve(MediaDriver driver) {
    while (true) {
      driver.sharedAgentInvoker().invoke();
      // The driver only moves limits, and need not delay each event.
      for (int step = 0; step < 100; step++) {
        serverStep.run();
      }
    }
  }

  private static Subscription relay(Aeron aeron) {
    var subscription = aeron.addSubscription(CHANNEL, BACK);
    var back = aeron.addExclusivePublication(CHANNEL, BACK);
    var image = imageOf(aeron.addSubscription(CHANNEL, OUT));
    await(back::isConnected);
    ControlledFragmentHandler copy =
        (buffer, at, length, header) ->
            back.offer(buffer, at, length) > 0
                ? ControlledFragmentHandler.Action.CONTINUE
                : ControlledFragmentHandler.Action.ABORT;
    serverStep = () -> image.controlledPoll(copy, BURST);
    return subscription;
  }

  /** The reader follows a replay of the recording, so each event comes from the Archive's file. */
  private static Subscription archive(
      MediaDriver driver, Aeron aeron, ExclusivePublication publication, Path folder) {
    var context = new Archive.Context().aeronDirectoryName(aeron.context().aeronDirectoryName());
    context.archiveDir(folder.toFile()).threadingMode(ArchiveThreadingMode.INVOKER);
    context.controlChannelEnabled(false).replicationChannel("aeron:udp?endpoint=127.0.0.1:0");
    context.mediaDriverAgentInvoker(driver.sharedAgentInvoker());
    context.archiveClientContext(new AeronArchive.Context().controlResponseChannel("aeron:ipc"));
    var archive = Archive.launch(context);
    serverStep = archive.invoker()::invoke;
    var control = new AeronArchive.Context().aeron(aeron).controlResponseChannel("aeron:ipc");
    var client = AeronArchive.connect(control.controlRequestChannel("aeron:ipc"));
    client.startRecording(CHANNEL, OUT, SourceLocation.LOCAL);
    var counters = aeron.countersReader();
    IntSupplier counter =
        () ->
            RecordingPos.findCounterIdBySession(
                counters, publication.sessionId(), client.archiveId());
    await(() -> counter.getAsInt() >= 0);
    long recording = RecordingPos.getRecordingId(counters, counter.getAsInt());
    return client.replay(recording, 0, Long.MAX_VALUE, "aeron:ipc", BACK);
  }

  private boolean publish() {
    event.putLong(0, sent);
    boolean isTaken = publication.offer(event) > 0;
    sent += isTaken ? 1 : 0;
    return isTaken;
  }

  private void awaitAll() {
    while (received < sent) {
      image.poll(check, BURST);
    }
  }

  private long[] latencies() {
    var times = new long[TIMED_EVENTS];
    for (int index = 0; index < TIMED_EVENTS; index++) {
      long start = System.nanoTime();
      await(this::publish);
      awaitAll();
      times[index] = System.nanoTime() - start;
      while (System.nanoTime() - start < PAUSE_NS) {
        Thread.onSpinWait();
      }
    }
    Arrays.sort(times);
    return times;
  }

  private long rate() {
    long start = System.nanoTime();
    long first = sent;
    while (System.nanoTime() - start < RATE_TIME_NS) {
      long end = sent - received + BURST <= IN_FLIGHT ? sent + BURST : sent;
      boolean hasRoom = true;
      while (sent < end && hasRoom) {
        hasRoom = publish();
      }
      image.poll(check, BURST);
    }
    awaitAll();
    return (long) ((sent - first) * 1e9 / (System.nanoTime() - start));
  }

  private static Image imageOf(Subscription subscription) {
    await(subscription::isConnected);
    return subscription.imageAtIndex(0);
  }

  private static void await(BooleanSupplier holds) {
    while (!holds.getAsBoolean()) {
      Thread.yield();
    }
  }

  private static void startDaemon(Runnable work) {
    var thread = new Thread(work);
    thread.setDaemon(true);
    thread.start();
  }

  private static void failLater() {
    try {
      Thread.sleep(TIMEOUT_MS);
    } catch (InterruptedException interrupted) {
      return;
    }
    fail("the measurement did not end in time");
  }

  private static void fail(String problem) {
    System.err.println(problem);
    Runtime.getRuntime().halt(1);
  }
}
