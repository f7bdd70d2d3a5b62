package millrace;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.Optional;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.eventmesh.client.grpc.consumer.EventMeshGrpcConsumer;
import org.junit.jupiter.api.Test;

/** The SDK never acks, and buffers what its listener has not yet taken. */
class StreamLossTest extends SdkTestBase {
  private static final Kind KIND = Kind.MESSAGE;

  private final Set<String> handled = ConcurrentHashMap.newKeySet();

  private void publish(int count) throws Exception {
    broker.publish(TOPIC, IntStream.range(0, count).mapToObj(id -> event(id, "")).toList());
  }

  /** A consumer that handles this many events, and then hangs until the test ends. */
  private EventMeshGrpcConsumer consume(int count, CountDownLatch hung) throws Exception {
    var allowance = new Semaphore(count);
    started.push(() -> allowance.release(1 << 20));
    return stream(
        KIND,
        message -> {
          if (!allowance.tryAcquire()) {
            hung.countDown();
            allowance.acquire();
          }
          handled.add(KIND.wordIn(message));
          return Optional.empty();
        });
  }

  private void awaitNoStream() throws Exception {
    Broker.eventually("the stream has ended", () -> inFlight() == 0);
  }

  private long inFlight() throws Exception {
    return broker.subscriptions().findValue("inFlight").asLong();
  }

  @Test
  void consumersThatStopEarlyLoseNothingAndUseNoAttempt() throws Exception {
    start("millrace.delivery.attempts.max=1");
    for (var count : new int[] {10, 3000}) {
      var hung = new CountDownLatch(1);
      var consumer = consume(count, hung);
      if (handled.isEmpty()) {
        publish(20_000);
      }
      assertTrue(hung.await(TIMEOUT_MS, TimeUnit.MILLISECONDS));
      Broker.eventually("the broker has sent ahead", () -> inFlight() >= 500);
      consumer.getChannel().shutdownNow();
      awaitNoStream();
      assertTrue(broker.lag() >= 20_000 - handled.size(), "only " + broker.lag() + " are left");
    }
    consume(1 << 20, new CountDownLatch(1));
    Broker.eventually("all have arrived", () -> handled.size() == 20_000);
    assertEquals(0, broker.metric("eventmesh_dlq_count"));
  }

  @Test
  void aConsumerThatHangsKeepsItsEventsAndOneThatReadsHasThemAcked() throws Exception {
    start("millrace.delivery.ack.timeout=2s");
    var hung = new CountDownLatch(1);
    var consumer = consume(0, hung);
    publish(1200);
    assertTrue(hung.await(TIMEOUT_MS, TimeUnit.MILLISECONDS));
    // Longer than the ack timeout and the pause between two pings together.
    Thread.sleep(8000);
    assertEquals(1200, broker.lag());
    consumer.close();
    awaitNoStream();

    consume(1 << 20, new CountDownLatch(1));
    Broker.eventually("all are acked", () -> broker.lag() == 0);
    assertEquals(1200, handled.size());
    assertEquals(0, broker.metric("eventmesh_redeliveries_count"));
  }
}
