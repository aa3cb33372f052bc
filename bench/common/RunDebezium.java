import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.io.FileReader;
import java.util.Properties;

/** Takes so many changes from Debezium's embedded engine, unserialized, and prints how long that took. */
public class RunDebezium {
    static long seen;
    static long started;

    public static void main(String[] arguments) throws Exception {
        Properties settings = new Properties();
        settings.load(new FileReader(arguments[0]));
        long expected = Long.parseLong(arguments[1]);
        DebeziumEngine.create(Connect.class)
                .using(settings)
                .using((success, message, error) -> {
                    System.err.println(message);
                    Runtime.getRuntime().halt(1);
                })
                .notifying((changes, committer) -> {
                    if (seen == 0) {
                        started = System.nanoTime();
                    }
                    seen += changes.size();
                    if (seen >= expected) {
                        System.out.println("milliseconds: " + (System.nanoTime() - started) / 1_000_000);
                        Runtime.getRuntime().halt(0);
                    }
                    committer.markBatchFinished();
                })
                .build()
                .run();
    }
}
